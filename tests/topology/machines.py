"""Small machines, written in NCCL's XML. GPU n is on bus 0x40 + n, and NIC n on bus 0x80 + n."""

import netdev

GEN4, GEN5 = "16.0 GT/s PCIe", "32.0 GT/s PCIe"
NVSWITCH = '<nvlink target="fffffff:ff:ff.0" count="18" tclass="0x068000"/>'
C2C = '<c2c bw="45000" count="10"/>'


def _tag(tag, inside, attributes):
    given = "".join(f' {name}="{value}"' for name, value in attributes.items() if value is not None)
    return f"<{tag}{given}>{''.join(inside)}</{tag}>\n"


def _pci(bus, code, inside, speed=GEN4, width=16, **ids):
    return _tag(
        "pci", inside, {"busid": f"0000:{bus:02x}:00.0", "class": code, "link_speed": speed, "link_width": width} | ids
    )


def system(*cpus):
    return _tag("system", cpus, {"version": 1})


def cpu(numa, *inside, **attributes):
    usual = {"numaid": numa, "arch": "x86_64", "vendor": "GenuineIntel", "familyid": 6, "modelid": 143}
    return _tag("cpu", inside, usual | attributes)


def switch(bus, *inside, **attributes):
    return _pci(bus, "0x060400", inside, **attributes)


def gpu(number, *links, sm=90, gcn=None, gdr=1, **link):
    attributes = {"dev": number, "sm": sm, "gcn": gcn, "rank": number, "gdr": gdr}
    return _pci(0x40 + number, "0x030200", [_tag("gpu", links, attributes)], **link)


def nic(number, gbps=200, gdr=1, **link):
    net = _tag("net", [], {"name": f"mlx5_{number}", "dev": number, "speed": gbps * 1000, "port": 1, "gdr": gdr})
    return _pci(0x80 + number, "0x020700", [f"<nic>{net}</nic>"], **link)


def to_gpu(number, count=1, tag="nvlink"):
    return f'<{tag} target="0000:{0x40 + number:02x}:00.0" count="{count}" tclass="0x030200"/>'


def to_switch(bus):
    return f'<pcilink target="0000:{bus:02x}:00.0"/>'


def load(folder, text):
    (folder / "machine.xml").write_text(text)
    return netdev.load_host(folder / "machine.xml")
