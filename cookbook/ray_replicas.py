"""A chain over a dataset, on two replicas: python cookbook/ray_replicas.py [MODEL]

It needs `pip install "ray[data]"`. On a cluster, give an id or a path that every node has.
"""

import os
import sys

import ray
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate

from langchain_localllm import load_chat_model

COUNTRIES = ["France", "Japan", "Italy", "Egypt", "Spain", "Germany", "Russia", "Greece"]
PROMPT = ChatPromptTemplate.from_template("What is the capital of {country}?")


class Replica:
    def __init__(self, chain) -> None:
        self.chain = chain  # Its model has come as options alone, and loads at the first call.

    def __call__(self, rows: dict) -> dict:
        answers = self.chain.batch([{"country": country} for country in rows["country"]])
        return {**rows, "answer": answers, "worker": [os.getpid()] * len(answers)}


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    with load_chat_model(model, temperature=0, max_tokens=16) as chat:
        chain = PROMPT | chat | StrOutputParser()
    rows = ray.data.from_items([{"country": name} for name in COUNTRIES], override_num_blocks=4)
    answered = rows.map_batches(
        Replica,
        fn_constructor_args=[chain],
        compute=ray.data.ActorPoolStrategy(size=2, max_tasks_in_flight_per_actor=1),
        batch_size=2,
        num_cpus=1,  # With GPUs: num_gpus=1
    )
    for row in answered.take_all():
        print(row["worker"], row["country"], repr(row["answer"]), sep="\t")


if __name__ == "__main__":
    main(*sys.argv[1:])
