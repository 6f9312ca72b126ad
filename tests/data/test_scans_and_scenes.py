"""Tiles of large images, no-data values, microscopy stacks and DICOM."""

import tracemalloc

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from data_files import opened, write_dicom, write_zip
from PIL import Image

from dinov2_win.data.datasets import pieces
from dinov2_win.data.images import decoding
from dinov2_win.data.images.decoding import Decoding, decode
from dinov2_win.data.images.image_ref import ImageRef, UnreadableImage
from dinov2_win.data.listing import file_types
from dinov2_win.errors import UserError

RAMP = np.tile(np.linspace(0, 1, 32), (32, 1))
SCENE = np.random.default_rng(0).integers(0, 256, (100, 150, 3), np.uint8)


def read(path, **settings):
    return decode(ImageRef(path.name, str(path)), Decoding(**settings)).astype(int)


def nodata_tag(text):
    return [(42113, "s", 0, text, True)]


def all_tiles(dataset, **settings):
    return {
        tuple(dataset.position(i).values()): decode(dataset.ref(i), Decoding(**settings)) for i in range(len(dataset))
    }


@pytest.mark.parametrize(
    ("values", "fill", "text"),
    [
        ((100 + 50 * RAMP).astype("f4"), -9999, "-9999"),
        ((100 + 50 * RAMP).astype("f4"), -3.4e38, "-3.4e+38"),
        ((100 + 50 * RAMP).astype("f4"), np.finfo("f4").min, "-3.4028234663852886e+38"),
        ((100 + 50 * RAMP).astype("f4"), np.finfo("f4").min, "-3.40282e+38"),
        ((100 + 50 * RAMP).astype("f4"), -0.1, "-0.1"),
        ((20000 + 1000 * RAMP).astype("u2"), 0, "0"),
    ],
)
def test_no_data_is_black_and_leaves_the_contrast_alone(values, fill, text, tmp_path):
    values[:8] = fill
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=nodata_tag(text))
    pixels = read(tmp_path / "a.tif")[..., 0]
    assert not pixels[:8].any()
    assert np.abs(pixels[8:] - 255 * RAMP[8:]).max() <= 1


@pytest.mark.parametrize("flavor", ["imagej", "ome"])
def test_the_axes_of_a_stack_come_from_its_file(flavor, tmp_path):
    stains = (np.stack([RAMP, RAMP.T, 1 - RAMP]) * 4000).astype("u2")
    stacks = {"CYX": stains, "ZCYX": np.stack([stains, 0 * stains]), "ZYX": stains}
    if flavor == "ome":
        stacks["CZYX"] = stacks["ZCYX"].swapaxes(0, 1)
    for axes, values in stacks.items():
        tifffile.imwrite(
            tmp_path / "a.tif", values, metadata={"axes": axes}, photometric="minisblack", **{flavor: True}
        )
        expected = np.dstack([RAMP] * 3 if axes == "ZYX" else [RAMP, RAMP.T, 1 - RAMP])
        assert np.abs(read(tmp_path / "a.tif") - 255 * expected).max() <= 1, axes


def test_a_huge_image_takes_less_than_twice_its_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_SHRUNK_FROM_PIXELS", 1 << 20)
    monkeypatch.setattr(decoding, "_BAND_VALUES", 1 << 17)
    values = np.tile(np.arange(3000, dtype="u2"), (3000, 1))
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=nodata_tag("0"))
    tracemalloc.start()
    pixels = decode(ImageRef("a", str(tmp_path / "a.tif")), Decoding(), detail=lambda width, height: 0.05)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5 * values.nbytes
    assert np.abs(pixels[..., 0] - np.linspace(0, 255, 300)).max() < 2
    assert Decoding().max_pixels > 10_980**2  # a tile of Sentinel-2


@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"byteorder": ">", "bigtiff": True},
        {"rowsperstrip": 7, "compression": "zlib", "predictor": True},
        {"tile": (16, 48)},
        {"tile": (32, 32), "compression": "lzw", "planarconfig": "separate"},
        {"planarconfig": "separate"},
        "png",
        "zip",
    ],
    ids=str,
)
def test_tiles_are_the_images_own_pixels(storage, tmp_path):
    path = tmp_path / ("a.png" if storage == "png" else "a.tif")
    if isinstance(storage, dict):
        stored = np.moveaxis(SCENE, 2, 0) if "planarconfig" in storage else SCENE
        tifffile.imwrite(path, stored, photometric="rgb", **storage)
    else:
        Image.fromarray(SCENE).save(path)
    if storage == "zip":
        path = write_zip(tmp_path / "a.zip", {"a.tif": path.read_bytes()})

    limit = {"max_pixels": 100} if isinstance(storage, dict) else {}  # which only reading by window can meet
    tiles = all_tiles(opened(path, tile_size=40, **limit), **limit)
    assert list(tiles) == [(x, y) for y in (0, 40, 60) for x in (0, 40, 80, 110)]
    for (x, y), pixels in tiles.items():
        assert np.array_equal(pixels, SCENE[y : y + 40, x : x + 40])


def test_blank_and_no_data_tiles_are_left_out_and_the_others_share_one_stretch(tmp_path):
    values = np.tile(np.linspace(1000, 5000, 96), (64, 1)).astype("u2")
    values[:32, :32] = 3000
    values[:32, 32:52] = 0
    tifffile.imwrite(tmp_path / "a.tif", values, tile=(16, 16), extratags=nodata_tag("0"))
    Image.new("RGB", (20, 20)).save(tmp_path / "small.png")

    dataset = opened(tmp_path, tile_size=32)
    assert list(dataset.names()) == [f"a.tif#x={x},y={y}" for x, y in [(64, 0), (0, 32), (32, 32), (64, 32)]] + [
        "small.png#x=0,y=0"
    ]
    assert dataset.blank_tiles == 2
    bottom = np.hstack([decode(dataset.ref(index), Decoding()) for index in (1, 2, 3)])
    assert np.abs(bottom[..., 0] - np.linspace(0, 255, 96)).max() <= 1
    assert len(opened(tmp_path, tile_size=32, min_tile_contrast=0)) == 6


def test_each_band_has_its_own_contrast_and_a_border_of_zeros_takes_none(tmp_path):
    values = (np.random.default_rng(0).integers(0, 100, (64, 96, 5)) + 9000 * np.arange(1, 6)).astype("u2")
    values[:, :32] = 0
    tifffile.imwrite(tmp_path / "bands.tif", values, photometric="minisblack", planarconfig="contig")
    tifffile.imwrite(tmp_path / "gray.tif", values[..., 0])
    assert len(opened(tmp_path / "bands.tif", tile_size=32)) == 4
    assert all(np.ptp(pixels) > 240 for pixels in all_tiles(opened(tmp_path / "gray.tif", tile_size=32)).values())


def test_too_many_tiles_and_none_at_all_are_refused(tmp_path):
    tifffile.imwrite(tmp_path / "blank.tif", np.zeros((64, 64), "u1"))
    with pytest.raises(UserError, match="only 4 blank"):
        opened(tmp_path / "blank.tif", tile_size=32)
    side = 8 * (int(pieces.MAX_TILES**0.5) + 1)
    empty_tiles = (b"" for _ in range((side // 1024 + 1) ** 2))
    tifffile.imwrite(
        tmp_path / "vast.tif", empty_tiles, shape=(side, side), dtype="u1", tile=(1024, 1024), compression="zlib"
    )
    with pytest.raises(UserError, match="the limit is 20,000,000"):
        opened(tmp_path / "vast.tif", tile_size=8)


SYNTAXES = [
    None,
    pydicom.uid.ImplicitVRLittleEndian,
    pydicom.uid.RLELossless,
    pydicom.uid.DeflatedExplicitVRLittleEndian,
]


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_dicom_is_rescaled_and_windowed(syntax, tmp_path):
    stored = (RAMP * 1000).astype("u2")
    tags = {"RescaleSlope": 2, "RescaleIntercept": -1024, "WindowCenter": [40, 600], "WindowWidth": [400, 50]}
    path = write_dicom(tmp_path / "IM0001", stored, syntax=syntax, **tags)
    hounsfield = 2.0 * stored - 1024
    expected = 255 * (((hounsfield - 39.5) / 399) + 0.5).clip(0, 1)
    assert np.abs(read(path)[..., 0] - expected).max() <= 0.51
    assert np.abs(read(path, value_range=[-1024, 976])[..., 0] - 255 * RAMP).max() <= 1

    write_dicom(path, stored, "MONOCHROME1", syntax, **tags)
    assert np.abs(read(path)[..., 0] - (255 - expected)).max() <= 0.51


@pytest.mark.windows
def test_dicom_frames_count_as_images(tmp_path):
    frames = np.stack([RAMP, RAMP.T, 1 - RAMP])
    write_dicom(tmp_path / "data" / "1.2.840.7", (frames * 900 - 400).astype("i2"))
    write_dicom(tmp_path / "data" / "color.dcm", SCENE, "RGB")
    write_dicom(tmp_path / "data" / "inverted.dcm", (RAMP * 255).round().astype("u1"), "MONOCHROME1")
    report = pydicom.dcmread(tmp_path / "data" / "color.dcm")
    del report.Rows, report.PixelData
    report.save_as(tmp_path / "data" / "report.dcm")

    dataset = opened(tmp_path / "data")
    assert [dataset.position(index)["frame"] for index in range(len(dataset))] == [0, 1, 2, 0, 0]
    images = [decode(dataset.ref(index), Decoding()) for index in range(5)]
    assert np.abs(np.stack(images[:3])[..., 0] - 255 * frames).max() <= 1
    assert np.array_equal(images[3], SCENE)
    assert np.abs(images[4][..., 0] - 255 * (1 - RAMP)).max() <= 1

    (tmp_path / "torn").write_bytes(bytes(128) + b"DICM")
    with pytest.raises(UnreadableImage, match="cut short"):
        read(tmp_path / "torn")


def test_without_pydicom_the_message_says_how_to_get_it(tmp_path, monkeypatch):
    write_dicom(tmp_path / "IM0001", SCENE, "RGB")
    monkeypatch.setattr(file_types, "_has_pydicom", lambda: False)
    with pytest.raises(UserError, match="pip install pydicom"):
        opened(tmp_path)


def lookup_table(values, bits):
    table = pydicom.Dataset()
    table.LUTDescriptor = [len(values), 0, bits]
    table.add_new("LUTData", "OW", values.astype("<u2").tobytes())
    return [table]


LEVELS = np.arange(4096, dtype="u2").reshape(64, 64)
WINDOW = {"WindowCenter": 2048, "WindowWidth": 1500}


@pytest.mark.parametrize(
    ("values", "tags", "expected"),
    [
        (LEVELS, WINDOW | {"VOILUTFunction": "SIGMOID"}, 255 / (1 + np.exp(-4 * (LEVELS - 2048.0) / 1500))),
        (LEVELS, {"VOILUTSequence": lookup_table(LEVELS.ravel() ** 0.5 * 64, 12)}, (LEVELS / 4095) ** 0.5 * 255),
        (LEVELS, {"VOILUTSequence": lookup_table(LEVELS.ravel() // 16, 8)}, LEVELS // 16),
        ((LEVELS // 64).astype("u1"), {"BitsStored": 6, "HighBit": 5}, LEVELS // 64 / 63 * 255),
    ],
    ids=["sigmoid", "table", "table of 8 bits", "6 bits"],
)
def test_dicom_looks_as_in_a_viewer(values, tags, expected, tmp_path):
    assert np.abs(read(write_dicom(tmp_path / "a.dcm", values, **tags))[..., 0] - expected).max() <= 1.5


@pytest.mark.parametrize("bits", [8, 16])
def test_a_dicom_palette_of_4096_colors(bits, tmp_path):
    ramp = (LEVELS.ravel() << 4 >> (16 - bits)).astype(f"<u{bits // 8}")
    tags = {}
    for color, entries in {"Red": ramp, "Green": ramp[::-1], "Blue": 0 * ramp}.items():
        tags[f"{color}PaletteColorLookupTableDescriptor"] = [4096, 0, bits]
        tags[f"{color}PaletteColorLookupTableData"] = entries.tobytes()
    pixels = read(write_dicom(tmp_path / "a.dcm", LEVELS, "PALETTE COLOR", **tags))
    assert np.abs(pixels - np.dstack([LEVELS // 16, 255 - LEVELS // 16, 0 * LEVELS])).max() <= 1


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (pydicom.uid.JPEGLosslessSV1, lambda values: imagecodecs.jpeg8_encode(values, lossless=True, bitspersample=12)),
        (pydicom.uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (pydicom.uid.JPEGExtended12Bit, lambda values: imagecodecs.jpeg8_encode(values, 100, bitspersample=12)),
    ],
    ids=["JPEG Lossless", "JPEG-LS", "12-bit JPEG"],
)
def test_compressed_dicom_reads_as_plain_dicom_does(syntax, encode, tmp_path):
    plain = write_dicom(tmp_path / "plain.dcm", LEVELS, BitsStored=12, HighBit=11, **WINDOW)
    dataset = pydicom.dcmread(plain)
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PixelData = pydicom.encaps.encapsulate([bytes(encode(LEVELS))])
    dataset.save_as(tmp_path / "packed.dcm")
    assert np.abs(read(tmp_path / "packed.dcm") - read(plain)).max() <= 1


def test_a_false_number_of_frames_is_refused(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", LEVELS, NumberOfFrames=100_000)
    assert len(opened(path)) == 1
    with pytest.raises(UnreadableImage, match="claims 100,000 frames"):
        read(path)


def test_a_stacks_slices_count_as_images(tmp_path):
    slices = np.arange(20, dtype="u1").repeat(64).reshape(20, 8, 8)
    tifffile.imwrite(tmp_path / "a.tif", slices, imagej=True, metadata={"axes": "ZYX"})
    assert [pixels.max() for pixels in all_tiles(opened(tmp_path)).values()] == list(range(20))
    assert len(opened(tmp_path, stack_slices=False)) == 1
