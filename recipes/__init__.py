"""The built-in recipes, one a file, written with the public interface alone."""
