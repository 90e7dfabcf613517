"""Frame sources (cameras, streams and files) and the frame grabber."""
