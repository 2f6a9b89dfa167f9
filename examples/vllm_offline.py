"""Steer in vLLM's offline `LLM`, with a mode for each request."""

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM("HuggingFaceTB/SmolLM2-360M-Instruct", additional_config={"latent_steering": "smollm2-360m"})
    chat = [{"role": "user", "content": "How many eggs fill 7 boxes of 6?"}]
    modes = [
        SamplingParams(temperature=0, max_tokens=128, extra_args={"lrs_mode": mode}) for mode in ("score", "steer")
    ]
    for request in llm.chat([chat, chat], modes):
        print(request.outputs[0].text, request.outputs[0].latent_steering, sep="\n")
