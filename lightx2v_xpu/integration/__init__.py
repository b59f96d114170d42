"""The diffusers plugin: one patch for each part, and the report. README.md has the design."""

from lightx2v_xpu.integration.acceleration import disable_xpu_acceleration, enable_xpu_acceleration
from lightx2v_xpu.integration.processor import XPUAttnProcessor
from lightx2v_xpu.integration.reporting import Report, report
from lightx2v_xpu.integration.switch import disable_xpu_sdp, enable_xpu_sdp

__all__ = [
    "Report",
    "XPUAttnProcessor",
    "disable_xpu_acceleration",
    "disable_xpu_sdp",
    "enable_xpu_acceleration",
    "enable_xpu_sdp",
    "report",
]
