"""A simulated accelerator, `sim`, and the same chip on its first day, `sim_xpu`."""

from phisdk.plugin import CUSTOM_DTYPES, XPU_DTYPES, Backend, hookimpl
from phisdk_sim.device import SimDevice, XpuDevice


def _load_sim(backend: Backend) -> None:
    from phisdk_sim import kernels, replay

    kernels.mirror_cpu(backend)
    backend.compiler()(replay.command_list)


def _load_xpu(backend: Backend) -> None:
    from phisdk_sim import xpu

    xpu.register(backend)


sim = Backend("sim", SimDevice, api=1, dtypes=CUSTOM_DTYPES, load=_load_sim)
sim_xpu = Backend("sim_xpu", XpuDevice, api=1, dtypes=XPU_DTYPES, load=_load_xpu)


@hookimpl
def phisdk_backends() -> list[Backend]:
    return [sim, sim_xpu]
