root: ??? # a folder of splits, or a manifest.jsonl or its folder
gsd: null # metres per pixel of tiles that do not state it
group_pattern: null # a regular expression that finds a tile's scene in its file name
