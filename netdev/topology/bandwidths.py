"""The figures behind every link, in GB/s. They are NCCL's and RCCL's: what such a link delivers, not its raw rate."""

import math
from collections.abc import Mapping

from netdev.config.schema import Place, key_of
from netdev.config.values import Config
from netdev.model.host import Cpu, Gpu, GpuLink, GpuLinkKind

Figures = Mapping[str, float]

FIGURES: Figures = {
    "local": 5000,  # within a device; no path is wider
    "pcie_gen1": 0.1875,  # a lane
    "pcie_gen2": 0.375,
    "pcie_gen3": 0.75,
    "pcie_gen4": 1.5,
    "pcie_gen5": 3,
    "pcie_gen6": 6,
    "pcie_unknown": 0.75,
    "net_unknown": 1.25,  # a port that does not tell its speed
    "nvlink_sm60": 18,  # a link
    "nvlink_sm86": 12,
    "nvlink_sm90": 20.6,
    "nvlink_sm100": 40.1,
    "nvlink_other": 20,
    "xgmi_gfx90a": 36,
    "xgmi_gfx94x": 48,
    "xgmi_other": 24,
    "cpu_amd": 16,  # between two NUMA nodes
    "cpu_arm": 6,
    "cpu_power": 32,
    "cpu_intel_emerald_rapids": 40,
    "cpu_intel_sapphire_rapids": 22,
    "cpu_intel_skylake": 10,
    "cpu_intel_other": 6,
    "cpu_zhaoxin_yongfeng": 9,
    "cpu_zhaoxin_other": 6,
    "cpu_unknown": 5000,
}
PCIE_GENERATIONS: Mapping[float | None, int] = {2.5: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6}
_UNKNOWN_WIDTH = 16
_MBPS_IN_GB_S = 8000
_INTEL_FROM_MODEL = ((207, "emerald_rapids"), (143, "sapphire_rapids"), (85, "skylake"))


def figures_of(config: Config | None) -> Figures:
    """Return the table with the configuration's overrides."""
    if config is None or not config.bandwidths:
        return FIGURES
    figures, place = dict(FIGURES), Place(str(config.source or ""), "bandwidths")
    for typed, value in config.bandwidths.items():
        key = key_of(typed, FIGURES, place)
        if not 0 < value < math.inf:
            raise (place / typed).error(f"a bandwidth is a number of GB/s above 0, not {value}")
        figures[key] = value
    return figures


def pcie(figures: Figures, speed_gts: float | None, width: int | None) -> float:
    generation = PCIE_GENERATIONS.get(speed_gts)
    return (width or _UNKNOWN_WIDTH) * figures[f"pcie_gen{generation}" if generation else "pcie_unknown"]


def net(figures: Figures, speed_mbps: int | None) -> float:
    return speed_mbps / _MBPS_IN_GB_S if speed_mbps else figures["net_unknown"]


def gpu_link(figures: Figures, gpu: Gpu, link: GpuLink) -> float:
    if link.kind is GpuLinkKind.C2C:
        return link.count * (link.speed_mbps or 0) / _MBPS_IN_GB_S
    if link.kind is GpuLinkKind.XGMI:
        gcn = "gfx94x" if gpu.gcn and gpu.gcn.startswith("gfx94") else gpu.gcn
        return link.count * figures.get(f"xgmi_{gcn}", figures["xgmi_other"])
    sm = gpu.sm or 0
    generation = 86 if sm == 86 else min(sm // 10 * 10, 100)
    return link.count * figures.get(f"nvlink_sm{generation}", figures["nvlink_other"])


def between_cpus(figures: Figures, cpu: Cpu) -> float:
    if cpu.arch in ("arm64", "ppc64"):
        return figures["cpu_arm" if cpu.arch == "arm64" else "cpu_power"]
    if cpu.vendor == "GenuineIntel":
        model = (cpu.family == 6 and cpu.model) or 0
        return figures["cpu_intel_" + next((name for first, name in _INTEL_FROM_MODEL if model >= first), "other")]
    if cpu.vendor in ("CentaurHauls", "Shanghai"):
        return figures["cpu_zhaoxin_yongfeng" if (cpu.family, cpu.model) == (7, 91) else "cpu_zhaoxin_other"]
    return figures["cpu_amd" if cpu.vendor == "AuthenticAMD" else "cpu_unknown"]
