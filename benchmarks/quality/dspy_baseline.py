"""DSPy's optimizers with default settings and plain chat turns. Requires dspy and optuna."""

import dspy
from dspy.utils.exceptions import AdapterParseError

VALIDATION_ROW_COUNT = 70
THREAD_COUNT = 32


class PlainTurns(dspy.Adapter):
    def format_system_message(self, signature):
        return signature.instructions

    def format_user_message_content(self, signature, inputs, **_):
        return inputs["input"]

    def format_assistant_message_content(self, signature, outputs, **_):
        return outputs["output"]

    def parse(self, signature, completion):
        return {"output": completion.strip()}


class LenientChatAdapter(dspy.ChatAdapter):
    """Falls back to the raw completion on a parse error, which would otherwise abort MIPROv2.

    Small models often do not follow DSPy's output format.
    """

    def parse(self, signature, completion):
        try:
            return super().parse(signature, completion)
        except AdapterParseError:
            return dict.fromkeys(signature.output_fields, completion.strip())


# MIPROv2's proposer puts the source of this class in its prompts, so any edit is a model input.
class Program(dspy.Module):
    """Only the task's own calls are plain. MIPRO's proposer keeps DSPy's format."""

    def __init__(self, instruction):
        super().__init__()
        self.predict = dspy.Predict(dspy.Signature("input -> output", instruction))

    def forward(self, input):  # noqa: A002 - DSPy passes the field by its name
        with dspy.context(adapter=PlainTurns()):
            return self.predict(input=input)


def optimize_prompt(optimizer_name, dataset, base_url):
    """Return the instruction and the demonstrations that the DSPy optimizer selects."""

    def create_model(**settings):
        return dspy.LM(
            f"openai/{dataset.model}", "chat", api_base=base_url, api_key="-", **settings
        )

    def score_prediction(example, prediction, trace=None):
        return dataset.score_output(example.toDict(), prediction.output)

    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=True)
    dspy.cache.reset_memory_cache()
    dspy.configure(
        lm=create_model(temperature=0, max_tokens=dataset.max_tokens), adapter=LenientChatAdapter()
    )
    examples = [
        dspy.Example(input=row["input"], output=row["output"]).with_inputs("input")
        for row in dataset.train_rows
    ]
    if optimizer_name == "mipro":
        proposer = create_model(temperature=1, max_tokens=200)
        optimizer = dspy.MIPROv2(
            score_prediction, prompt_model=proposer, num_threads=THREAD_COUNT, seed=dataset.seed
        )
    else:
        optimizer = dspy.BootstrapFewShotWithRandomSearch(
            score_prediction, num_threads=THREAD_COUNT
        )
    splits = {
        "trainset": examples[VALIDATION_ROW_COUNT:],
        "valset": examples[:VALIDATION_ROW_COUNT],
    }
    predictor = optimizer.compile(Program(dataset.instruction), **splits).predict
    return predictor.signature.instructions, [
        dict(demonstration) for demonstration in predictor.demos
    ]
