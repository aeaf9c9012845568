"""Small sysfs trees, laid out as the kernel does."""

import os

ROOT_PORT, UPSTREAM, DOWNSTREAM = "0000:00:01.0", "0000:01:00.0", "0000:02:00.0"
NO_GID = ":".join(["0000"] * 8)


class Sysfs:
    def __init__(self, root):
        self.root = root
        (root / "sys").mkdir(parents=True, exist_ok=True)

    def write(self, folder, **files):
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (self.root / folder / name).write_bytes(value if isinstance(value, bytes) else f"{value}\n".encode())
        return folder

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).symlink_to(os.path.relpath(target, path.rpartition("/")[0]))

    def function(self, *chain, code="0x020000", driver=None, **files):
        path = self.write("/".join(["sys/devices/pci0000:00", *chain]), **{"class": code}, **files)
        self.link(f"sys/bus/pci/devices/{chain[-1]}", path)
        if driver:
            self.link(f"{path}/driver", f"sys/bus/pci/drivers/{driver}")
        return path

    def _device(self, kind, name, function, files):
        path = self.write(f"{function or 'sys/devices/virtual'}/{kind}/{name}", **files)
        self.link(f"sys/class/{kind}/{name}", path)
        if function:
            self.link(f"{path}/device", function)
        return path

    def interface(self, name, function=None, **files):
        return self._device("net", name, function, {"type": 1, "operstate": "up"} | files)

    def rdma(self, name, function=None, *, layer="Ethernet", rate="100 Gb/sec (4X EDR)", gids=(), **files):
        """Return the folder of port 1. ``gids`` has (gid, type, interface) or None for each slot."""
        path = self._device("infiniband", name, function, files)
        port = self.write(f"{path}/ports/1", state="4: ACTIVE", link_layer=layer, rate=rate)
        for index, slot in enumerate(gids):
            for folder, value in zip(("gids", "gid_attrs/types", "gid_attrs/ndevs"), slot or [NO_GID], strict=False):
                self.write(f"{port}/{folder}", **{str(index): value})
        return port
