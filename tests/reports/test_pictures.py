"""The pictures of the `visualize` command."""

import numpy as np
import pytest
from helpers import TINY, command_here, picture
from PIL import Image

GAP = 4  # pixels between the cells of a picture


@pytest.mark.parametrize("size", [(60, 20), (1, 1), (3, 500)])
@pytest.mark.parametrize(
    ("kind", "rows", "columns"),
    [
        ("pca", 2, 1),  # the image, above its colors
        ("attention", 1, 4),  # the image, the mean, and two heads
    ],
)
def test_a_feature_map_keeps_the_shape_of_its_image(kind, rows, columns, size, finished_run):
    picture(0, size).save("a.png")

    command_here("visualize", kind, "--weights", finished_run, "--data", "a.png", "--device", "cpu")

    pixels = np.asarray(Image.open(f"{kind}.png"))
    cell_height = (pixels.shape[0] + GAP) // rows - GAP
    cell_width = (pixels.shape[1] + GAP) // columns - GAP
    image_width, image_height = size
    assert np.sign(cell_width - cell_height) == np.sign(image_width - image_height)
    last_cell = pixels[-cell_height:, -cell_width:]
    assert last_cell.std(axis=(0, 1)).min() > 5  # It is not blank in any channel.


def test_crops_show_their_masks(photos):
    options = ("--config", TINY, "--data", photos, "--device", "cpu", "ibot.mask_sample_probability=1")

    command_here("visualize", "crops", "--output", "a.png", *options)

    pixels = np.asarray(Image.open("a.png"))
    two_cells = 2 * (112 + GAP)
    global_crops = pixels[:, :two_cells]
    masked_crops = pixels[:, two_cells : 2 * two_cells]
    differs = global_crops != masked_crops
    assert 0.05 < differs.any(axis=2).mean() < 0.5
    assert set(masked_crops[differs]) == {128}
