import pandas as pd
import pytest
from matplotlib.figure import Figure

from moelab.lab.study import Study
from moelab.lab.study.plots import legibility, style
from moelab.lab.study.plots.vision import least_difference


def panel():
    axes = Figure((3, 2), layout="constrained").subplots()
    axes.set(xlabel="step", ylabel="time (ms)")
    return axes


def test_the_simulation_confuses_red_and_green_but_no_two_of_the_palette():
    assert least_difference("black", "white")[0] == pytest.approx(100, abs=0.1)
    distance, vision = least_difference("tab:red", "tab:green")
    assert (distance < 10, vision) == (True, "deuteranopia")
    assert min(least_difference(a, b)[0] for a in style.COLOURS for b in style.COLOURS if a != b) > 15


@pytest.mark.parametrize(
    ("kind", "cue"), [("plot", {"marker": "s"}), ("errorbar", {"ls": ":"}), ("bar", {"hatch": "/"})]
)
def test_series_in_like_colours_need_another_cue(kind, cue):
    def faults(colour, **looks):
        axes = panel()
        getattr(axes, kind)([0, 1], [1, 2], color="tab:red", label="a")
        getattr(axes, kind)([0, 1], [2, 1], color=colour, label="b", **looks)
        return legibility.faults(axes.figure)

    assert faults("tab:green") == ["'a' and 'b' look alike with deuteranopia; give one another marker, dash or hatch"]
    assert faults("tab:green", **cue) == faults("tab:blue") == []


def test_numbers_need_a_label_and_names_do_not():
    axes = panel()
    axes.set(xlabel="", ylabel="")
    axes.bar(["mixtral", "olmoe"], [1, 2])
    assert legibility.faults(axes.figure) == ["the y axis of panel 1 has numbers, but no label with their unit"]


def test_saving_warns_of_overlaps_and_at_smoke_refuses_faults(tmp_path):
    axes = panel()
    for text in ("first", "second"):
        axes.text(0.5, 0.5, text)
    with pytest.warns(UserWarning, match="overlaps") as caught:
        Study("q", "smoke", tmp_path).save("plot", axes.figure)
    assert [str(each.message) for each in caught] == ["in the picture 'plot', 'first' overlaps 'second'"]
    axes = panel()
    axes.set_xlabel("")
    with pytest.raises(ValueError, match="'plot', the x axis of panel 1"):
        Study("q", "smoke", tmp_path).save("plot", axes.figure)
    with pytest.warns(UserWarning, match="the x axis"):
        Study("q", "cpu", tmp_path).save("plot", axes.figure)
    assert (tmp_path / "cpu/q/plot.png").exists()


def test_a_claims_picture_must_be_of_this_run(tmp_path):
    Study("q", "cpu", tmp_path).save("plot", Figure((0.1, 0.1)))
    study = Study("q", "cpu", tmp_path)
    study.require("drops fall", True, "they fell", picture="plot")
    with pytest.raises(ValueError, match="the picture 'plot' of the claim 'drops fall' was never saved"):
        study.finish()
    assert not (study.folder / "claims.json").exists()


def test_whiskers_of_a_speed_are_those_of_its_time_turned_over():
    rows, values = pd.DataFrame({"ms": [2.0], "ms_p10": [1.0], "ms_p90": [8.0]}), pd.Series([10.0])
    assert [each.item() for each in style.whiskers(values, rows)] == [5, 30]
    assert [each.item() for each in style.whiskers(values, rows, inverse=True)] == [7.5, 10]
