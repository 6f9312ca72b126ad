"""Show how a dataset is understood: each file's label, mask, group and split, or why it is left out."""

import sys

from dinov2_win.cli.data_flags import add_data_options, add_dataset, data_settings
from dinov2_win.cli.parsing import Parser, command, read_given
from dinov2_win.config import Config
from dinov2_win.data.datasets.specs import check_output_is_not_a_source, is_bundled
from dinov2_win.data.manifest.account import account_of, announce
from dinov2_win.data.manifest.csv_file import MANIFEST, write_manifest
from dinov2_win.data.manifest.reading import read_manifest
from dinov2_win.data.manifest.request import DataRequest, Purpose
from dinov2_win.errors import UserError
from dinov2_win.system import files, outputs


@command
def main(argv: list[str]) -> None:
    """Run the command line `argv`."""
    args = build_parser().parse_intermixed_args(argv)
    describe(args.data, read_given(args, data_settings(args)).config, args.masks or "", args.output)


def describe(data: str, config: Config, masks: str = "", output: str | None = None) -> None:
    """Print the account of what `evaluate --data` would use, and write its manifest to `output`."""
    path = files.writable_file(output, (".csv",)) if output else None
    if path:
        check_output_is_not_a_source(str(path), data)
        outputs.check_replaceable(path, MANIFEST)
        if is_bundled(data):
            raise UserError("The bundled images are not files, so no manifest can name them. Leave out --output.")

    channels = config.student.in_chans
    request = DataRequest(data, config.data, Purpose.DESCRIPTION, channels, holds_out=True, masks=masks, output=path)
    manifest = read_manifest(request)
    parts = {
        "Training data": (manifest.is_learned, "training"),
        "Validation data": (manifest.is_scored, manifest.scored_part),
    }
    images = {
        heading: manifest.images(which.nonzero()[0], config.data, channels, part, is_scored=True)
        for heading, (which, part) in parts.items()
        if which.any()
    }
    announce(account_of(manifest, images, channels))
    if path:
        with outputs.claimed(path, MANIFEST):
            write_manifest(manifest, path)
        print(f"Wrote {files.plain(path)}. Correct whatever is wrong in it, and give it as --data.")


def build_parser() -> Parser:
    """Describe the command line."""
    parser = Parser("describe", __doc__)
    add_dataset(parser, "--data", required=True, help="the images")
    add_dataset(
        parser, "--masks", help='their masks, if those are not found: a folder, or a pattern such as "*_gt.png"'
    )
    parser.add_argument("--output", metavar="FILE.csv", help="write a row for each file; that table is valid --data")
    parser.add_settings("a YAML file with `data` settings")
    add_data_options(parser)
    return parser


if __name__ == "__main__":
    sys.exit(main())
