"""Fills a guest's store on the host, where that is quick."""

from dsec.tools.images.guests import import_disk, store_kernel
from libdsec.sync import DSecClient
from support import guests, starter
from support.nodes import write_config


def fill_store(scratch, store, *, for_vms=False):
    """Store the starter image, and perhaps the kernel and the disk that the tests' VMs boot."""
    with DSecClient.embedded(config=write_config(scratch, store=store)) as client:
        client.import_image(starter.tarball(), "debian")
        if for_vms:
            store_kernel(client, guests.kernel_directory(), "dsec-kernel")
            guests.write_disk(disk := scratch / "system.raw")
            import_disk(client, disk, "system")
            disk.unlink()
