"""Masks in the formats of labeling tools. An annotation file stands in the manifest where a mask's file would."""
