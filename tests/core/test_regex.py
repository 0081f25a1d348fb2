import sys

import numpy as np
import pytest

import jaxonnx
from jaxonnx import ops
from tests.support import assert_matches, node_model, run_onnxruntime, run_ours


def test_patterns_that_would_backtrack_for_ever_finish():
    texts = np.array(["a" * 200, "aab"], object)
    assert ops.regex_full_match(texts, pattern="(a+)+b").tolist() == [False, True]
    options = {"domain": "com.microsoft", "opset": 1, "mark": 0, "mincharnum": 1, "pad_value": "#"}
    (tokens,) = run_ours(*node_model("Tokenizer", [texts], tokenexp="(a|a)+b", **options))
    assert tokens.tolist() == [["#"], ["aab"]]


@pytest.mark.parametrize("pattern", [r"\p{Greek}+", r"(?U)é+t."])
def test_all_of_the_syntax_works(pattern):
    assert_matches(run_onnxruntime, "RegexFullMatch", [np.array(["λογ", "été"], object)], pattern=pattern)


def test_without_re2_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "re2", None)
    with pytest.raises(jaxonnx.UnsupportedError, match=r"jaxonnx\[re2\]"):
        ops.regex_full_match(["a"], pattern="not compiled before")
