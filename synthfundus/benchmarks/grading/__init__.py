"""Does synthetic data improve a grade classifier?"""
