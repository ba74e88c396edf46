/*
 * The parser of the guest's CM messages, which needs no adapter
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "../../../hw/rdma/ibverbs/cm/message.h"
#include "fuzz.h"

#define MAD_BYTES 256

/* Whatever can be read must mean the same when it has been written again. */
void step_cm_message(Input *in)
{
    /* On the heap, ASan guards both ends of it. */
    g_autofree uint8_t *mad = g_malloc(MAD_BYTES);
    CmMessage first = { CM_REQ + input_byte(in) % (CM_DREP - CM_REQ + 1) };
    CmMessage second;

    cm_message_write(&first, mad);
    for (int rounds = input_byte(in) % 16; rounds >= 0; rounds--) {
        input_patch(in, mad, MAD_BYTES);
    }
    if (!cm_message_read(&first, mad)) {
        return;
    }
    g_assert_false(cm_is_answer_to_probe(mad));
    cm_message_write(&first, mad);
    g_assert_true(cm_message_read(&second, mad));
    g_assert_cmpint(first.kind, ==, second.kind);
    g_assert_true(!memcmp(&first.transaction, &second.transaction,
                          endof(CmMessage, private_data) -
                          offsetof(CmMessage, transaction)));
}
