import copy
from types import SimpleNamespace

import numpy as np
import torch
from diffusers.video_processor import VideoProcessor
from hypothesis import given
from hypothesis import strategies as st

from lightx2v_xpu.integration import transfer


@given(
    batch=st.integers(1, 2),
    count=st.integers(1, 20),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    output_type=st.sampled_from(["np", "pt", "pil"]),
    normalize=st.booleans(),
)
def test_the_frames_are_those_of_stock(batch, count, dtype, output_type, normalize):
    pipe = SimpleNamespace(video_processor=VideoProcessor(do_normalize=normalize))
    video = (3 * torch.rand(batch, 3, count, 4, 6) - 1.5 if normalize else torch.rand(batch, 3, count, 4, 6)).to(dtype)
    stock, before = pipe.video_processor.postprocess_video(video, output_type), set(vars(pipe.video_processor))
    transfer.enable(pipe)
    ours = copy.deepcopy(pipe).video_processor.postprocess_video(video=video, output_type=output_type)
    assert type(ours) is type(stock)
    if output_type == "np":
        np.testing.assert_array_equal(ours, stock, strict=True)
        assert ours.flags.c_contiguous
    else:
        assert torch.equal(ours, stock) if output_type == "pt" else ours == stock
    transfer.disable(pipe)
    assert set(vars(pipe.video_processor)) == before
