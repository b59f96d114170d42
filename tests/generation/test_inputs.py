import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import read_image, read_prompts

PROMPTS = ["a cat, running", "一只猫在跑", "قطة تجري 🐈", '#1 "dog"; sleeps']
GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
CLEAN = Image.fromarray(GREY).convert("RGB")
EXIF_ORIENTATION = 0x0112


@pytest.mark.parametrize(
    ("name", "mode"), [("a.png", "L"), ("a.png", "RGBA"), ("a.png", "P"), ("a.webp", "RGB"), ("a.tiff", "CMYK")]
)
def test_an_image_in_any_mode(tmp_path, name, mode):
    Image.fromarray(GREY).convert(mode).save(tmp_path / name, lossless=True)
    assert np.array_equal(read_image(tmp_path / name), CLEAN)


def test_a_16_bit_image(tmp_path):
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "a.png")
    assert np.array_equal(read_image(tmp_path / "a.png"), CLEAN)


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
def test_a_photo_taken_sideways(tmp_path, name):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = 6
    CLEAN.transpose(Image.Transpose.ROTATE_90).save(tmp_path / name, exif=exif, lossless=True)
    assert np.array_equal(read_image(tmp_path / name), CLEAN)


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


def test_an_unreadable_image(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:900])
    (tmp_path / "text.png").write_text("hello")
    for name in ("cut.jpg", "text.png", "absent.png"):
        with pytest.raises(UserError, match=name):
            read_image(tmp_path / name)


@given(
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.lists(st.sampled_from(["", " ", "\t", "\N{NO-BREAK SPACE}"]), max_size=2),
    st.booleans(),
)
def test_prompts_as_people_save_them(tmp_path, encoding, newline, blanks, last_newline):
    lines = [
        line for prompt in PROMPTS for line in (*blanks, prompt.replace(" ", "".join(blanks) or " ") + "".join(blanks))
    ]
    (tmp_path / "a.txt").write_bytes((newline.join(lines) + newline * last_newline).encode(encoding))
    assert read_prompts(tmp_path / "a.txt") == PROMPTS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("café".encode("cp1252"), "UTF-8"),
        ("cat".encode("utf-16"), "UTF-8"),
        ("cat".encode("utf-16-le"), "UTF-8"),
        (b" \r\n", "no prompts"),
    ],
)
def test_prompts_that_cannot_be_read(tmp_path, data, message):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(UserError, match=message):
        read_prompts(tmp_path / "a.txt")
