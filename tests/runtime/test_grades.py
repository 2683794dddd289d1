import pytest

from synthfundus import UserError
from synthfundus.runtime.grades import ICDR, parse_grade, round_to_grade

SPELLINGS = {
    0: ["0", "No_DR", "no apparent retinopathy", "NoDR", "Healthy", "0 - No DR"],
    1: ["1.0", "Mild NPDR", "mild non-proliferative DR"],
    2: ["2,0", "grade_2", "2-moderate"],
    3: ["Severe", "stage3"],
    4: ["PDR", "Proliferate_DR", "proliferative"],
    None: ["5", "-1", "2.5", "", "DR", "2 - severe", "patient 3", "moderate to severe"],
}


@pytest.mark.parametrize(("grade", "spellings"), SPELLINGS.items())
def test_parse_grade_accepts_common_spellings(grade, spellings):
    assert {text: parse_grade(text) for text in spellings} == dict.fromkeys(spellings, grade)


def test_parse_stage_accepts_numbers_names_and_fractions():
    assert [ICDR.parse_stage(stage) for stage in (3, "3", "severe", "2.5")] == [3, 3, 3, 2.5]


def test_round_to_grade_rounds_halves_up():
    assert [round_to_grade(severity) for severity in (0.49, 0.5, 2.5, 4)] == [0, 1, 3, 4]


@pytest.mark.parametrize("stage", [7, "-1", "4.1", "nan", "bad"])
def test_parse_stage_rejects_other_values(stage):
    with pytest.raises(UserError, match="from 0 to 4"):
        ICDR.parse_stage(stage)
