"""What a model is for, done on seeded inputs as its users do it."""

import pytest
from checkpoint_cases import bert, clip, converted, t5, tiny_vit, tiny_whisper

from dtype_bridge import checkpoints

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("scheme", ["W8A8", pytest.param("nvfp4", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("make", "job"),
    [
        (t5, "generate"),
        (tiny_whisper, "generate"),
        (bert, "encode"),
        (tiny_vit, "see an image"),
        (clip, "encode"),
    ],
)
def test_a_model_does_its_job_at_the_first_call(tmp_path, make, job, scheme):
    report = checkpoints.verify(converted(make(), tmp_path, scheme))
    assert (report.status, report.job) == ("right", job) and report.outputs_sqnr > 20, report
