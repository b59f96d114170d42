"""The ComfyUI node. It imports neither ComfyUI nor diffusers; README.md says how it fits in."""

from lightx2v_xpu.comfyui.node import AttentionNode

# Saved workflows name the node by this key.
NODE_CLASS_MAPPINGS = {"LightX2VXPUAttention": AttentionNode}
NODE_DISPLAY_NAME_MAPPINGS = {"LightX2VXPUAttention": "lightx2v-xpu attention"}
