"""Boxes, instance masks and keypoints, for detectors."""
