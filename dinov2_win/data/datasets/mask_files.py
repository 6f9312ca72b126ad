"""Recognizing segmentation masks among a dataset's files, and pairing them with their images, by name."""

import re
from collections.abc import Sequence

from dinov2_win.data.datasets.layout import IMAGE_FOLDERS, folder_of

_WORDS = r"masks?|labels?|annotations?|annots?|anns?|segs?|segmentations?|segmentationclass|trimaps?"
_WORDS += r"|gt|gtfine|ground[-_ ]?truth"
_MASK_FOLDER = re.compile(rf"(?:(.+)[-_ ])?(?:{_WORDS})", re.IGNORECASE)  # such as `masks` or `train_masks`
_MASK_SUFFIX = re.compile(rf"(?:[-_. ](?:{_WORDS}|labelids))+$")
_IMAGE_SUFFIX = re.compile(r"[-_. ](?:image|img|sat|rgb|leftimg8bit)$")
_IMAGE_FOLDER = re.compile(rf"(?:(.+)[-_ ])?(?:{'|'.join(IMAGE_FOLDERS)})", re.IGNORECASE)
_LOSSLESS = (".png", ".tif", ".tiff", ".bmp", ".gif", ".pgm", ".pbm")


def is_mask_folder(name: str) -> bool:
    """Return whether a folder has one of the usual names for one of masks."""
    return _MASK_FOLDER.fullmatch(name) is not None


def is_image_folder(name: str) -> bool:
    """Return whether a folder has one of the usual names for one of images."""
    return _IMAGE_FOLDER.fullmatch(name) is not None


def find_masks(names: Sequence[str]) -> list[int]:
    """Return the positions of the files that are named like a mask, and that have an image to go with.

    Both are needed, since `with_mask` and `without_mask` may as well be classes of faces.
    """
    roles = {
        folder: [_MASK_FOLDER.fullmatch(part) for part in folder.split("/")] for folder in set(map(folder_of, names))
    }
    mask_folders = {folder for folder, matches in roles.items() if any(matches)}
    # A JPEG file in `face_mask` is a photo, but in plain `masks` it is a mask that was saved badly.
    plain_mask_folders = {folder for folder in mask_folders if any(match and not match[1] for match in roles[folder])}

    def is_candidate(name: str) -> bool:
        if not name.lower().endswith(_LOSSLESS):
            return bool(plain_mask_folders) and folder_of(name) in plain_mask_folders
        return folder_of(name) in mask_folders or _MASK_SUFFIX.search(_stem(name)) is not None

    candidates = {index for index, name in enumerate(names) if is_candidate(name)}
    if not candidates:
        return []
    images = {pairing_key(name) for index, name in enumerate(names) if index not in candidates}
    stems = {key.rpartition("/")[2] for key in images}

    def has_image(name: str) -> bool:
        key = pairing_key(name)
        is_named_so_twice = folder_of(name) in mask_folders and _MASK_SUFFIX.search(_stem(name)) is not None
        return key in images or (is_named_so_twice and key.rpartition("/")[2] in stems)

    return sorted(index for index in candidates if has_image(names[index]))


def pairing_key(name: str) -> str:
    """Return what an image and its mask share: `train/7` for both `train/images/7.jpg` and `train/masks/7_mask.png`."""
    folders = []
    for folder in name.lower().split("/")[:-1]:
        role = _MASK_FOLDER.fullmatch(folder) or _IMAGE_FOLDER.fullmatch(folder)
        folders.append(role[1] if role else folder)
    stem = _IMAGE_SUFFIX.sub("", _MASK_SUFFIX.sub("", _stem(name)))
    return "/".join([*filter(None, folders), re.sub(r"\.(jpe?g|png|tiff?)$", "", stem)])


def _stem(name: str) -> str:
    file_name = name.rpartition("/")[2].lower()
    return file_name.rpartition(".")[0] or file_name
