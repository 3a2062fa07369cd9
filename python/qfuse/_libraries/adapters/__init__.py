"""For each package that `patch` knows, a function `adapt` that makes its edits."""
