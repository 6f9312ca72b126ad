"""Masks are told from images and paired with them, in the layouts that public datasets have."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from data_files import described, mask_pairs, opened, scene, write_images
from PIL import Image

from dinov2_win.config.schema import Data
from dinov2_win.data.images.image_ref import ImageRef
from dinov2_win.data.images.label_masks import IGNORED, read_mask
from dinov2_win.data.images.legends import read_legend
from dinov2_win.data.manifest.masked_images import MaskedImages
from dinov2_win.errors import UserError

NUMBERS = (11, 12, 13)
EXIF_ORIENTATION = 0x0112


def write_pairs(image, *masks, numbers=NUMBERS):
    """Write images and masks under `data`, with each number in place of the `#` in their names."""
    for number in numbers:
        photo, labels = scene([number, len(image)])
        for name, content in {image: photo, **dict.fromkeys(masks, Image.fromarray(labels * 127))}.items():
            path = Path("data", name.replace("#", str(number)))
            path.parent.mkdir(parents=True, exist_ok=True)
            content.save(path)
    return {
        image.replace("#", str(number)): masks[0].replace("#", str(number)) if masks else None for number in numbers
    }


@pytest.mark.parametrize(
    "names",
    [
        "train/images/#.jpg train/masks/#.png",
        "images/train/#.jpg annotations/train/#_mask.png",
        "JPEGImages/#.jpg SegmentationClass/#.png SegmentationObject/#.png",
        "train_images/#.tif train_labels/#.tif",
        "images/#.jpg masks/#.jpg",
        "#.png #_mask.png",
        "#_sat.jpg #-GT.png",
        "#.jpg #.seg.png",
        "#.jpg #.png",
        "images/#.jpg labels/#.jpg.png",
        "train/0001TP_#.png trainannot/0001TP_#.png",
        "train/0001TP_#.png train_labels/0001TP_#_L.png",
        "training/images/#_training.tif training/1st_manual/#_manual1.gif",
        "leftImg8bit/val/ulm/ulm_#_leftImg8bit.png gtFine/val/ulm/ulm_#_gtFine_labelIds.png "
        "gtFine/val/ulm/ulm_#_gtFine_color.png gtFine/val/ulm/ulm_#_gtFine_instanceIds.png",
    ],
)
def test_each_image_gets_its_mask_and_no_mask_is_an_image(names):
    expected = write_pairs(*names.split())
    assert mask_pairs(described("data")) == expected
    assert len(opened("data", skip_masks=False)) == len(NUMBERS) * len(names.split())


def test_classes_that_are_named_like_masks_stay(tmp_path):
    write_images(tmp_path, ["mask/1.png", "with_mask/1.png", "without_mask/1.png", "zorro/a_mask.png"])
    assert len(opened(tmp_path)) == 4


def test_of_two_kinds_of_mask_the_user_chooses():
    drawn = write_pairs("images/#.tif", "1st_manual/#_manual1.gif", "mask/#_mask.gif")
    assert len(opened("data")) == len(NUMBERS)  # Training needs no answer.
    with pytest.raises(UserError, match=r'--masks "\*/1st_manual/\*"'):
        described("data")
    assert mask_pairs(described("data", masks="*/1st_manual/*")) == drawn


def test_an_image_without_a_defect_has_an_empty_mask():
    cracked = write_pairs("test/crack/#.png", "ground_truth/crack/#_mask.png")
    good = write_pairs("test/good/#.png") | write_pairs("train/good/#.png", numbers=[1, 2])
    assert mask_pairs(described("data")) == cracked | dict.fromkeys(good, "")


@pytest.mark.parametrize("start", ["", "/another/machine/"])
def test_a_list_pairs_images_with_masks(start):
    expected = write_pairs("a/#.png", "masks/x#.png")
    Path("data/pairs.txt").write_text("".join(f"{start}{image} {start}{mask}\n" for image, mask in expected.items()))
    assert mask_pairs(described("data/pairs.txt")) == expected


def box(value, dtype=np.uint8):
    values = np.zeros((32, 32), dtype)
    values[4:20, 4:20] = value
    return values


def legend_and_labels(*masks, **settings):
    """Save `masks`, and return their classes and the labels of each."""
    sources = []
    for number, mask in enumerate(masks):
        name = f"{number}.png" if isinstance(mask, Image.Image) else f"{number}.tif"
        mask.save(name) if isinstance(mask, Image.Image) else tifffile.imwrite(name, mask)
        sources.append(ImageRef(name, name))
    legend = read_legend(sources, Data(**settings))
    return legend.names, [legend.labels_of(read_mask(source, 10_000).codes) for source in sources]


def test_stray_pixels_and_soft_edges_are_no_classes(printed):
    stray = box(128)
    stray[24:, 24:] = 255
    stray[0, 30] = 7
    assert legend_and_labels(stray)[0] == ["0", "128", "255"]
    assert "form no areas" in printed()

    soft = Image.fromarray(box(255)).rotate(20, Image.Resampling.BILINEAR)
    names, (labels,) = legend_and_labels(soft)
    assert names == ["0", "255"]
    assert np.array_equal(labels, np.asarray(soft) > 127)


def test_an_object_is_one_class_however_tools_have_written_it():
    in_opacity = Image.fromarray(np.dstack([box(0)] * 3 + [box(255)]))
    for masks in ([box(1), box(255)], [in_opacity]):
        names, labels = legend_and_labels(*masks)
        assert len(names) == 2
        assert all(np.array_equal(own, box(1)) for own in labels)


def test_pixels_without_data_are_ignored():
    values = box(1, np.float32)
    values[-1] = np.nan
    names, (labels,) = legend_and_labels(values)
    assert names == ["0", "1"]
    assert np.array_equal(labels == IGNORED, np.isnan(values))


def test_a_masks_no_data_tag_is_honored():
    values = box(1)
    values[-1] = 9
    tifffile.imwrite("a.tif", values, extratags=[(42113, "s", 0, "9", True)])
    assert read_legend([ImageRef("a.tif", "a.tif")], Data()).names == ["0", "1"]


def test_palettes_that_disagree_are_asked_about():
    masks = [Image.fromarray(box(1)) for _ in range(2)]
    masks[0].putpalette([0, 0, 0, 255, 0, 0])
    masks[1].putpalette([0, 0, 0, 0, 255, 0])
    with pytest.raises(UserError, match="mask_palette=index"):
        legend_and_labels(*masks)
    assert [len(legend_and_labels(*masks, mask_palette=way)[0]) for way in ("index", "color")] == [2, 3]


@pytest.mark.parametrize(
    ("orientation", "turn_masks", "quarter_turns", "warns"),
    [(6, None, -1, True), (3, None, 0, True), (3, True, 2, False)],
)
def test_a_mask_is_turned_with_its_photo_if_it_must_be_or_on_request(
    orientation, turn_masks, quarter_turns, warns, printed
):
    write_pairs("images/#.jpg", "masks/#.png")
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = orientation
    for path in Path("data/images").iterdir():
        Image.open(path).copy().save(path, exif=exif)

    manifest = described("data")
    masked = MaskedImages(manifest, Data(turn_masks=turn_masks), 3).part(manifest.is_used, "whole")
    first = read_mask(next(iter(masked.whole_masks())), 10_000).codes
    assert np.array_equal(first, np.rot90(np.asarray(Image.open("data/masks/11.png")), quarter_turns))
    assert ("EXIF" in printed()) == warns
