/*
 * Reading a fuzzer's input
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "fuzz.h"

uint8_t input_byte(Input *in)
{
    if (!in->size) {
        return 0;
    }
    in->size--;
    return *in->data++;
}

uint16_t input_word(Input *in)
{
    uint8_t low = input_byte(in);

    return input_byte(in) << 8 | low;
}

void input_patch(Input *in, void *bytes, size_t size)
{
    for (int patches = input_byte(in) % 4; patches && size; patches--) {
        size_t at = (size > 256 ? input_word(in) : input_byte(in)) % size;
        size_t width = 1 << input_byte(in) % 4;

        for (; width && at < size; width--) {
            ((uint8_t *)bytes)[at++] = input_byte(in);
        }
    }
}
