root: ??? # a folder of splits or of tiles, or a manifest.jsonl or its folder
gsd: null # metres per pixel of tiles that do not state their resolution
group_pattern: null # a regular expression that finds a tile's scene in its file name
mask_suffix: null # the text that follows the image's name in a mask's name, such as _label
positive_values: null # the class codes that are PV, such as [211, 212]
mask_threshold: null # for JPEG or anti-aliased masks: PV is above this value
