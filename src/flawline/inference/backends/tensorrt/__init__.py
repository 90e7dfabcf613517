"""TensorRT 10.3 to 11: building engines, caching them, and running them."""
