"""Linear layers, with storage kept apart from arithmetic. See README.md."""

from lightx2v_xpu.linear.layer import Linear, adopt
from lightx2v_xpu.linear.storage import Stored, dequantise, quantise

__all__ = ["Linear", "Stored", "adopt", "dequantise", "quantise"]
