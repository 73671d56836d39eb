"""From text files and folders to hashed token shards. `build.build_corpus` is the way in."""
