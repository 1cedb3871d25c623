"""The attention of a padded, packed or windowed batch, without a sequence-by-sequence mask."""
