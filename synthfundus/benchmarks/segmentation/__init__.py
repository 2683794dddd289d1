"""Does a vessel or lesion segmenter learn from synthetic images and masks?"""
