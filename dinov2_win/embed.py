"""Write the features of a folder's images, with their file names."""

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from dinov2_win.cli import launching
from dinov2_win.cli.data_flags import add_data_options, add_dataset, data_settings
from dinov2_win.cli.parsing import Parser, command, positive, read_given, up_to
from dinov2_win.config.schema import MAX_BATCH_SIZE
from dinov2_win.data.datasets.specs import check_output_is_not_a_source, locate
from dinov2_win.evaluation.options import EmbedOptions
from dinov2_win.evaluation.output_kinds import FEATURES
from dinov2_win.launch.launcher import launch
from dinov2_win.launch.options import Launch
from dinov2_win.system import files, outputs
from dinov2_win.weights.locate import locate_weights

if TYPE_CHECKING:
    from dinov2_win.distributed.context import DistContext


@command
def main(argv: list[str]) -> None:
    """Run the command line `argv`."""
    args = build_parser().parse_intermixed_args(argv)
    flags = {"evaluation.image_size": args.image_size} | data_settings(args)
    given = read_given(args, flags)
    options = EmbedOptions(
        weights=args.weights,
        data=args.data,
        output=args.output,
        patches=args.patches,
        batch_size=args.batch_size,
        config=given.config,
        given=given.keys,
        arch_overrides=given.arch_overrides,
    )
    embed(options, launching.launch_options(args, given.config))


def embed(options: EmbedOptions, launch_options: Launch) -> None:
    """Check the input, and compute the features on the ranks that `launch_options` describes."""
    locate(options.data)
    path = files.writable_file(options.output, (".npz",) if options.patches else (".npz", ".csv"))
    check_output_is_not_a_source(options.output, options.data)
    outputs.check_replaceable(path, FEATURES)
    locate_weights(options.weights)  # Any download happens here, since in a rank it would look like a hang.
    launch(_embed_on_rank, options, path, options=launch_options)


def _embed_on_rank(dist_ctx: "DistContext", options: EmbedOptions, path: Path) -> None:
    # These import torch, which only the ranks need.
    from dinov2_win.evaluation.embedding import write_embeddings
    from dinov2_win.evaluation.setup import within_free_memory

    claim = outputs.claimed(path, FEATURES) if dist_ctx.is_main else contextlib.nullcontext()
    with claim, within_free_memory(dist_ctx):
        write_embeddings(dist_ctx, options, path)


def build_parser() -> Parser:
    """Describe the command line."""
    parser = Parser("embed", __doc__)
    parser.add_weights()
    add_dataset(parser, "--data", required=True, help="the images, in all splits")
    parser.add_argument("--output", required=True, metavar="FILE", help="the .npz or .csv file to write")
    parser.add_argument("--patches", action="store_true", help="also write each patch's features, to a .npz file")
    parser.add_argument(
        "--image-size",
        type=positive,
        metavar="N",
        help="the side, in pixels, of the images that the model sees (default: the size stored with the weights)",
    )
    parser.add_argument(
        "--batch-size", type=up_to(MAX_BATCH_SIZE), metavar="N", help="images at a time on each card (default: 64)"
    )
    parser.add_settings("a config of the original, for weights that do not describe themselves")
    add_data_options(parser)
    launching.add_device_options(parser)
    return parser


if __name__ == "__main__":
    sys.exit(main())
