import io
import struct

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import read_image, read_prompts
from lightx2v_xpu.generation.inputs import upright_rgb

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


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", GREY.astype(np.uint16) * 257),
        ("a.pgm", GREY.astype(np.uint16) * 257),
        ("a.tiff", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("a.tiff", (GREY / 255 * (2**31 - 1)).astype(np.int32)),
        ("a.tiff", GREY.astype(np.float32) / 255),
    ],
)
def test_an_image_of_any_depth(tmp_path, name, values):
    Image.fromarray(values).save(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name), CLEAN)


def display_p3():
    """sRGB's curve with wider primaries, as iPhones save."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.292, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, primary in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(each * 2**16) for each in primary))
    return bytes(profile)


@pytest.mark.parametrize(
    ("name", "mode"), [("a.jpg", "RGB"), ("a.png", "RGBA"), ("a.png", "P"), ("a.avif", "RGB"), ("a.heic", "RGB")]
)
def test_a_colour_profile_is_applied(tmp_path, name, mode):
    pillow_heif.register_heif_opener()
    shown, profile = (40, 160, 90), display_p3()
    stored = ImageCms.profileToProfile(
        Image.new("RGB", (64, 64), shown), ImageCms.createProfile("sRGB"), io.BytesIO(profile)
    )
    assert abs(stored.getpixel((0, 0))[0] - shown[0]) > 30
    (stored.quantize() if mode == "P" else stored.convert(mode)).save(tmp_path / name, icc_profile=profile, quality=100)
    image = read_image(tmp_path / name)
    assert image.getpixel((8, 8)) == pytest.approx(shown, abs=5)
    assert np.array_equal(upright_rgb(image), image)


def test_a_10_bit_heic_taken_sideways(tmp_path):
    pixels = np.zeros((64, 128, 3), np.uint16)
    pixels[:, :64] = 2**15
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = 6
    pillow_heif.from_bytes("RGB;16", (128, 64), pixels.tobytes()).save(tmp_path / "a.heic", exif=exif.tobytes())
    image = read_image(tmp_path / "a.heic")
    assert image.size == (64, 128)
    assert (image.getpixel((32, 8))[0], image.getpixel((32, 120))[0]) == pytest.approx((128, 0), abs=3)


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
@pytest.mark.parametrize("damage", [{"exif": b"Exif\0\0garbage!"}, {"icc_profile": b"garbage"}])
def test_damaged_metadata_does_not_hide_the_picture(tmp_path, name, damage):
    CLEAN.save(tmp_path / name, lossless=True, **damage)
    assert np.array_equal(read_image(tmp_path / name), CLEAN)


@given(st.sampled_from(["jpg", "png", "webp", "avif", "heic", "tiff", "gif"]), st.floats(0, 0.9))
def test_an_image_that_is_cut_off_gets_one_line(tmp_path, suffix, share):
    pillow_heif.register_heif_opener()
    file = tmp_path / f"cut.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)).save(file)
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * share)])
    with pytest.raises(UserError, match=rf"\A.*{file.name}.*\Z"):
        read_image(file)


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
