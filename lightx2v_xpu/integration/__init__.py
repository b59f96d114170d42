"""The diffusers plugin. It holds no code for any one model: see `routing` for how that works."""

from lightx2v_xpu.integration.processor import XPUAttnProcessor
from lightx2v_xpu.integration.reporting import Report, report
from lightx2v_xpu.integration.switch import disable_xpu_sdp, enable_xpu_sdp

__all__ = ["Report", "XPUAttnProcessor", "disable_xpu_sdp", "enable_xpu_sdp", "report"]
