"""Detections, box geometry, image I/O, pre- and postprocessing, tiling, frame checks and annotation."""
