"""The files of pose estimation programs."""
