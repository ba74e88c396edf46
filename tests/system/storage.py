# SPDX-License-Identifier: GPL-2.0-or-later
"""Setting up storage between a server and a client, and checking its data."""

import contextlib

NVME_MODULES = ("brd", "nvmet_rdma", "nvme_rdma", "crc32c_generic")
RAM_DISK = "modprobe brd rd_nr=1 rd_size=65536"


@contextlib.contextmanager
def nvme_target(server):
    """The target has a port on each of the server's devices."""
    server.run(f"""
        {RAM_DISK}
        modprobe nvmet_rdma
        mount -t configfs none /sys/kernel/config
        cd /sys/kernel/config/nvmet
        mkdir subsystems/test subsystems/test/namespaces/1
        echo 1 >subsystems/test/attr_allow_any_host
        echo /dev/ram0 >subsystems/test/namespaces/1/device_path
        echo 1 >subsystems/test/namespaces/1/enable
        for address in {" ".join(device.ip for device in server.devices)}; do
            port=ports/$((count += 1))
            mkdir $port
            echo rdma >$port/addr_trtype
            echo ipv4 >$port/addr_adrfam
            echo $address >$port/addr_traddr
            echo 4420 >$port/addr_trsvcid
            ln -s $PWD/subsystems/test $port/subsystems/test
        done""")
    yield
    server.run("""
        cd /sys/kernel/config/nvmet
        rm ports/*/subsystems/test
        rmdir ports/* subsystems/test/namespaces/1 subsystems/test
        cd /
        umount /sys/kernel/config""")


@contextlib.contextmanager
def nvme_disk(server, client):
    """Yields the disk's path in the client."""
    client.run(f"""
        modprobe nvme_rdma
        echo transport=rdma,traddr={server.ip},nqn=test >/dev/nvme-fabrics""")
    client.until("[ -b /dev/nvme0n1 ]")
    yield "/dev/nvme0n1"
    client.run("echo 1 >/sys/class/nvme/nvme0/delete_controller")
    client.until("[ ! -e /sys/class/nvme/nvme0 ]")


def verify_disk(client, disk, cases=(("4k", 16), ("1m", 4)), size="4m"):
    """fio writes, reads back and compares, at each block size and depth."""
    jobs = " ".join(f"--name=case --bs={block} --iodepth={depth} --stonewall"
                    for block, depth in cases)
    output = client.run(
        f"fio --filename={disk} --direct=1 --ioengine=libaio --rw=randwrite "
        f"--size={size} --verify=crc32c --verify_fatal=1 --verify_state_save=0 "
        f"--randrepeat=0 --thread {jobs}", 300)
    assert output.count("err= 0") == output.count(" read: IOPS") == len(cases)


def verify_files(server, client, remount):
    """/export is mounted on /mnt. Each side compares what the other wrote."""
    sizes = "1 4095 70001 3000000"
    write = ("for size in %s; do head -c $size /dev/urandom >/tmp/part; "
             "dd status=none bs=1M if=/tmp/part of=%s/%s-$size; "
             "echo \"$(md5sum </tmp/part | cut -c-32)  %s-$size\"; done")
    down = server.run(write % (sizes, "/export", "down", "down"))
    up = client.run(write % (sizes, "/mnt", "up", "up"))
    client.run(remount)
    for guest, folder in (client, "/mnt"), (server, "/export"):
        checked = guest.run(f"cd {folder}; md5sum -c <<END\n{down}{up}END")
        assert checked.count(": OK") == 8


@contextlib.contextmanager
def exported(server):
    server.run("mkdir -p /export; mount -t tmpfs export /export")
    yield
    server.until("umount /export")


def verify_mount(server, client, mount, option):
    assert option in client.run(f"{mount}; grep /mnt /proc/mounts")
    verify_files(server, client, f"umount /mnt; {mount}")
    client.run("umount /mnt")


def verify_nfs(server, client):
    with exported(server):
        server.run("""
            modprobe -a nfsd rpcrdma
            mount -t nfsd nfsd /proc/fs/nfsd
            mkdir -p /var/lib/nfs/v4recovery
            touch /var/lib/nfs/etab
            exportfs -i -o rw,fsid=0,insecure,no_root_squash '*:/export'
            rpc.mountd -N 2 -N 3
            rpc.nfsd -N 3 --grace-time 10 --rdma=20049 2
            # This only saves time, and Linux 7 refuses it without nfsdcld.
            echo Y >/proc/fs/nfsd/v4_end_grace || true""")
        client.run("modprobe -a nfsv4 rpcrdma")
        verify_mount(server, client, "mount.nfs -o vers=4.2,proto=rdma,"
                     f"port=20049 {server.ip}:/ /mnt", "proto=rdma")
        server.run("rpc.nfsd 0; pkill rpc.mountd; exportfs -uaf")
        server.until("umount /proc/fs/nfsd")
