"""Pure functions from one model to another: tidy, fold, fuse, place quantizers."""
