"""Draw a backbone's patch features (pca) or attention, or the crops and masks that training sees."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from dinov2_win.cli.data_flags import add_data_options, add_dataset, data_settings
from dinov2_win.cli.parsing import Parser, command, read_given, up_to
from dinov2_win.distributed.placement import Connection
from dinov2_win.launch.launcher import launch
from dinov2_win.launch.options import Launch
from dinov2_win.system import files, outputs
from dinov2_win.visualization.image_grids import PICTURE
from dinov2_win.visualization.options import VisualizeOptions
from dinov2_win.weights.locate import locate_weights

if TYPE_CHECKING:
    from dinov2_win.distributed.context import DistContext


@command
def main(argv: list[str]) -> None:
    """Run the command line `argv`."""
    parser = build_parser()
    args = parser.parse_intermixed_args(argv)
    if args.kind == "crops":
        args.config = args.config or "vits14"
    elif not args.weights:
        parser.error(f"{args.kind} needs --weights")

    given = read_given(args, data_settings(args))
    config = given.config
    data = args.data or config.train.dataset_path
    if not data:
        parser.error(f"{args.kind} needs --data")

    options = VisualizeOptions(
        kind=args.kind,
        data=data,
        output=os.path.join(args.output_dir, args.output or f"{args.kind}.png"),
        weights=args.weights or "",
        count=args.count,
        image_size=args.image_size,
        config=config,
        arch_overrides=given.arch_overrides,
    )
    visualize(options, args.device)


def visualize(options: VisualizeOptions, device: str = "auto") -> None:
    """Check the input, and draw the picture on one rank. `device` is "auto", "cuda" or "cpu"."""
    path = files.writable_file(options.output, (".png", ".jpg", ".jpeg"))
    outputs.check_replaceable(path, PICTURE)
    if options.weights:
        locate_weights(options.weights)  # Any download happens here, since in a rank it would look like a hang.
    launch(_visualize_on_rank, options, path, options=Launch(connection=Connection(device)))


def _visualize_on_rank(dist_ctx: "DistContext", options: VisualizeOptions, path: Path) -> None:
    # These import torch, which only the rank needs.
    from dinov2_win.evaluation.setup import within_free_memory
    from dinov2_win.visualization.drawing import write_picture

    with outputs.claimed(path, PICTURE), within_free_memory(dist_ctx):
        write_picture(dist_ctx, options, path)


def build_parser() -> Parser:
    """Describe the command line."""
    parser = Parser("visualize", __doc__)
    parser.add_argument(
        "kind",
        choices=("pca", "attention", "crops"),
        help="pca gives parts with similar features similar colours; attention shows where the model looks; "
        "crops shows what training makes of each image, and needs no weights",
    )
    parser.add_weights(required=False)
    add_dataset(parser, "--data", help="the images (default: the config's training images)")
    parser.add_argument("--output", metavar="FILE", help="the .png or .jpg file to write (default: <kind>.png)")
    parser.add_argument(
        "--output-dir", default="", metavar="DIR", help="the folder for that file (default: the current one)"
    )
    parser.add_argument(
        "--count",
        type=up_to(256),
        default=VisualizeOptions.count,
        metavar="N",
        help="how many images to take from a folder (default: %(default)s)",
    )
    parser.add_argument(
        "--image-size",
        type=up_to(2048),
        metavar="N",
        help="for pca and attention: resize each image to about N x N pixels in area; more gives finer maps "
        "(default: twice the size stored with the weights)",
    )
    parser.add_argument(
        "--device",
        choices=("auto", "cuda", "cpu"),
        default="auto",
        help="where to run the model (default: on a card, if there is one)",
    )
    parser.add_settings("for crops: the training config (default: vits14)")
    add_data_options(parser)
    return parser


if __name__ == "__main__":
    sys.exit(main())
