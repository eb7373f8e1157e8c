"""Fills a guest's store on the host, where that is quick."""

import os
import shutil

from dsec.tools.images.guests import import_disk, store_kernel
from libdsec.sync import DSecClient
from support import guests, starter
from support.nodes import write_config

COLD_MB = 768


def _store_cold_layer(client, directory):
    """Store random data, with the sum of the first byte of each of its pages."""
    directory.mkdir()
    total = 0
    with (directory / "data").open("wb") as data:
        for _ in range(COLD_MB):
            data.write(block := os.urandom(1 << 20))
            total += sum(block[::4096])
    (directory / "sum").write_text(f"{total}\n")
    client.build_layer(directory, "cold", at="/cold")
    shutil.rmtree(directory)


def fill_store(scratch, store, *, for_vms=False):
    """Store the starter image, and perhaps what VMs need. Their cache lies beside the store."""
    config = write_config(scratch, store=store, cache_dir=store.with_name("cache"), lazy_load=False)
    with DSecClient.embedded(config=config) as client:
        client.import_image(starter.tarball(), "debian")
        if for_vms:
            store_kernel(client, guests.kernel_directory(), "dsec-kernel")
            guests.write_disk(disk := scratch / "system.raw")
            import_disk(client, disk, "system")
            disk.unlink()
            _store_cold_layer(client, scratch / "cold")
        client.fetch_image("debian", layers=[each.name for each in client.list_layers()])
