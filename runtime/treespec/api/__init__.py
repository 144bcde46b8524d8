"""The classes of the public Python API, which `treespec` exports."""
