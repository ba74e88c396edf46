/*
 * Sums arrays between two ranks by Gloo's ibverbs transport, and checks every
 * element. TCP carries only the addresses of the QPs.
 *
 *   gloo-allreduce DEVICE GID-INDEX BYTES ROUNDS PORT [SERVER]
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <arpa/inet.h>
#include <err.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <map>
#include <string>
#include <vector>

#include <gloo/allreduce_halving_doubling.h>
#include <gloo/allreduce_ring.h>
#include <gloo/allreduce_ring_chunked.h>
#include <gloo/rendezvous/context.h>
#include <gloo/transport/ibverbs/device.h>

using Bytes = std::vector<char>;
using Context = std::shared_ptr<gloo::rendezvous::Context>;

static int meet(int port, const char *server)
{
    sockaddr_in address = { AF_INET, htons(port) };
    auto *name = reinterpret_cast<sockaddr *>(&address);
    int fd = socket(AF_INET, SOCK_STREAM, 0);

    if (server) {
        address.sin_addr.s_addr = inet_addr(server);
        if (connect(fd, name, sizeof(address))) {
            err(1, "connect");
        }
        return fd;
    }
    if (bind(fd, name, sizeof(address)) || listen(fd, 1)) {
        err(1, "listen");
    }
    return accept(fd, nullptr, nullptr);
}

/* Gloo's own stores need a shared folder or Redis. */
class SocketStore : public gloo::rendezvous::Store {
public:
    explicit SocketStore(int fd) : fd(fd) {}

    void set(const std::string &key, const Bytes &value) override
    {
        values[key] = value;
        put(Bytes(key.begin(), key.end()));
        put(value);
    }

    Bytes get(const std::string &key) override
    {
        while (!values.count(key)) {
            Bytes name = take();

            values[std::string(name.begin(), name.end())] = take();
        }
        return values[key];
    }

    void wait(const std::vector<std::string> &keys) override
    {
        for (const auto &key : keys) {
            get(key);
        }
    }

private:
    void put(const Bytes &bytes)
    {
        ssize_t size = bytes.size();

        if (write(fd, &size, sizeof(size)) != sizeof(size) ||
            write(fd, bytes.data(), size) != size) {
            err(1, "write");
        }
    }

    void receive(void *into, ssize_t size)
    {
        if (size && recv(fd, into, size, MSG_WAITALL) != size) {
            errx(1, "the peer has gone");
        }
    }

    Bytes take()
    {
        ssize_t size;

        receive(&size, sizeof(size));
        Bytes bytes(size);
        receive(bytes.data(), size);
        return bytes;
    }

    int fd;
    std::map<std::string, Bytes> values;
};

/* No two are alike, so a stale or misplaced element gives a wrong sum. */
static uint64_t term(uint64_t rank, uint64_t round, uint64_t index)
{
    return (round << 33 | index << 1 | rank) * 0x9e3779b97f4a7c15;
}

/*
 * Gloo's algorithms and barriers return before their last sends complete, yet
 * Gloo aborts if such a send's buffer is destroyed. A QP completes in order,
 * so one more exchange waits for all that has gone before, in each direction.
 */
static void drain(Context context)
{
    auto &pair = context->getPair(!context->rank);
    int slot = context->nextSlot(), out = 0, in;
    auto sending = pair->createSendBuffer(slot, &out, sizeof(out));
    auto receiving = pair->createRecvBuffer(slot, &in, sizeof(in));

    sending->send();
    sending->waitSend();
    receiving->waitRecv();
}

static int rounds_begun;

template <template <typename> class Allreduce>
static void check(const char *name, Context context, size_t bytes, int rounds)
{
    std::vector<uint64_t> data(bytes / sizeof(uint64_t));
    Allreduce<uint64_t> allreduce(context, { data.data() }, data.size());

    while (rounds--) {
        int round = rounds_begun++;

        for (size_t i = 0; i < data.size(); i++) {
            data[i] = term(context->rank, round, i);
        }
        allreduce.run();
        for (size_t i = 0; i < data.size(); i++) {
            if (data[i] != term(0, round, i) + term(1, round, i)) {
                errx(1, "%s: element %zu is wrong in round %d", name, i, round);
            }
        }
    }
    drain(context);
    printf("checked %s\n", name);
}

int main(int argc, char **argv)
{
    if (argc != 6 && argc != 7) {
        errx(2, "arguments: DEVICE GID-INDEX BYTES ROUNDS PORT [SERVER]");
    }
    size_t bytes = std::stoul(argv[3]);
    int rounds = std::stoi(argv[4]);
    SocketStore store(meet(std::stoi(argv[5]), argv[6]));
    auto device = gloo::transport::ibverbs::CreateDevice(
        { argv[1], 1, std::stoi(argv[2]) });
    auto context = std::make_shared<gloo::rendezvous::Context>(!!argv[6], 2);

    context->setTimeout(std::chrono::minutes(2));
    context->connectFullMesh(store, device);
    check<gloo::AllreduceRing>("ring", context, bytes, rounds);
    check<gloo::AllreduceRingChunked>("chunked ring", context, bytes, rounds);
    check<gloo::AllreduceHalvingDoubling>("halving and doubling", context,
                                          bytes, rounds);
    /* Neither QP may go while the other still waits for an ACK. */
    store.set("done " + std::to_string(context->rank), {});
    store.get("done " + std::to_string(!context->rank));
    return 0;
}
