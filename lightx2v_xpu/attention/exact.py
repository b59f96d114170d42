"""One exact call on one back end, mask analysis included."""

from lightx2v_xpu import backends
from lightx2v_xpu.attention.masks import block_list, block_map
from lightx2v_xpu.backends.contract import Call, Result

# With fewer scores than this, a dozen small operations cost more than a kernel loses by masking every block.
ANALYSED_SCORES = {"cpu": 2**21, "gpu": 2**28}


def run(name: str, call: Call) -> Result:
    if name != "torch" and (call.mask is not None or call.causal):
        batch, queries, heads, _ = call.q.shape
        if batch * heads * queries * call.k.shape[1] >= ANALYSED_SCORES["cpu" if call.q.is_cpu else "gpu"]:
            call = call._replace(blocks=block_list(block_map(call), call))
    return backends.get(name).run(call)
