import param

import workbench as wb


class Settings(wb.StudySettings):
    runs_in_kernel = True
    uses_gpu = True
    memory_setting = "steps"
    primary_settings = ("steps", "pause", "fault")

    steps = param.Integer(5, bounds=(1, None), doc="The length of each walk.")
    pause = param.Number(0.0, bounds=(0, None), doc="Seconds to sleep in each step.")
    fault = param.Selector(objects=["none", "refuse", "bug", "crash", "memory"], doc="The failure to inject.")
    scales = param.NumericTuple((1, 1), doc="The step size of each of two walks.")
    padding_bytes = param.Integer(0, doc="Bytes to add to the result.")
    call_log = param.String("", doc="A file to which every fit appends a line.")
