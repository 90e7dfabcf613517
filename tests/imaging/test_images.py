import os
import threading

import cv2
import numpy as np
import pytest
from PIL import Image

from flawline import FlawlineError, Frame
from flawline.imaging.images import list_images, read_image, read_image_size, write_image
from flawline.station.sources import factory, image_files

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 64), np.uint8)
IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_applies_exif_orientation(orientation, suffix, tmp_path):
    path = tmp_path / f"image{suffix}"
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"quality": 100} if suffix == ".jpg" else {}
    Image.fromarray(PIXELS).save(path, exif=exif, **options)
    transposed = PIXELS.T if orientation > 4 else PIXELS
    expected = np.flip(transposed, [(), (1,), (0, 1), (0,)][(orientation - 1) % 4])
    assert read_image_size(path) == expected.shape[::-1]
    assert np.abs(read_image(path).astype(int) - expected).max() <= 2


def test_write_image_round_trips_16_bits_with_non_ascii_name(tmp_path):
    write_image(tmp_path / "钢板 é.png", PIXELS.astype(np.uint16) * 16)
    assert (read_image(tmp_path / "钢板 é.png") == PIXELS.astype(np.uint16) * 16).all()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.7])
def test_read_image_refuses_truncated_file_by_name(suffix, fraction, tmp_path):
    content = cv2.imencode(suffix, PIXELS)[1].tobytes()
    (tmp_path / f"truncated{suffix}").write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(FlawlineError, match=f"truncated{suffix}"):
        read_image(tmp_path / f"truncated{suffix}")


def test_read_image_accepts_jpeg_trailer(tmp_path):
    (tmp_path / "a.jpg").write_bytes(cv2.imencode(".jpg", PIXELS)[1].tobytes() + b"trailer \xff\xda bytes")
    assert read_image(tmp_path / "a.jpg").shape == PIXELS.shape


def test_read_image_refuses_multi_page_tiff(tmp_path):
    cv2.imwritemulti(str(tmp_path / "pages.tif"), [PIXELS, PIXELS])
    with pytest.raises(FlawlineError, match="several images"):
        read_image(tmp_path / "pages.tif")


def test_read_image_refuses_too_many_pixels_from_header(tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 13000 13000 255 ")
    with pytest.raises(FlawlineError, match="more than"):
        read_image(tmp_path / "huge.pgm")


def test_list_images_sorts_naturally_without_hidden_files_or_link_cycles(tmp_path):
    for name in ("f10.PNG", "f2.png", "._f2.png", "notes.txt"):
        (tmp_path / name).touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    assert [path.name for path in list_images(tmp_path)] == ["f2.png", "f10.PNG"]


def read_directory(directory):
    return list(factory.open_source(str(directory)).read(threading.Event()))


@pytest.mark.parametrize(
    ("name", "image_format"),
    [
        ("a.jfif", "JPEG"),
        ("a.jpe", "JPEG"),
        ("a.gif", "GIF"),
        ("a.jp2", "JPEG2000"),
        ("a.dib", "BMP"),
        ("a.pnm", "PPM"),
        ("a.avif", "AVIF"),
        ("a.png ", "PNG"),
        ("a.jpg_large", "JPEG"),
        ("frame.0001", "TIFF"),
        ("no suffix", "PNG"),
    ],
)
def test_image_file_source_reads_unusual_suffixes(name, image_format, tmp_path):
    IMAGE.save(tmp_path / name, image_format)
    (tmp_path / "README").write_text("BM is no bitmap")
    (frame,) = read_directory(tmp_path)
    assert frame.pixels.shape[:2] == (64, 64)


def test_image_file_source_reports_unsupported_formats_and_broken_links(tmp_path):
    IMAGE.save(tmp_path / "a.dng", "TIFF")
    (tmp_path / "share").symlink_to(tmp_path / "unmounted")
    raw, link = read_directory(tmp_path)
    assert "Convert it" in raw.reason
    assert "Cannot read" in link.reason
    assert raw.reason_code == link.reason_code == "unreadable_file"


def test_list_images_refuses_an_unreadable_directory(tmp_path, monkeypatch):
    (tmp_path / "locked").mkdir()
    IMAGE.save(tmp_path / "a.png")
    scandir = os.scandir

    def deny_access(path):  # permissions do not bind root
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_access)
    with pytest.raises(FlawlineError, match="locked: Permission denied"):
        list_images(tmp_path)


def test_image_file_source_continues_after_running_out_of_memory(tmp_path, monkeypatch):
    for name in ("1.png", "2.png"):
        IMAGE.save(tmp_path / name)

    def read_image(path):
        if path.name == "1.png":
            raise MemoryError
        return np.asarray(IMAGE)

    monkeypatch.setattr(image_files, "read_image", read_image)
    gap, frame = read_directory(tmp_path)
    assert (gap.frames, gap.reason_code, type(frame)) == (1, "out_of_memory", Frame)
