"""The templates of the native runner and its thread pool."""
