"""Ask a steering server for four answers, and keep the one that scores best. Start the server with:

vllm serve HuggingFaceTB/SmolLM2-360M-Instruct --host 127.0.0.1 --latent-steering smollm2-360m
"""

from openai import OpenAI

client = OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none")
reply = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "How many eggs fill 7 boxes of 6?"}],
    n=4,
    temperature=0.7,
    max_tokens=128,
    extra_body={"vllm_xargs": {"lrs_mode": "score"}},
)
best = max(reply.choices, key=lambda choice: choice.latent_steering["score"] or 0)
print(best.message.content, best.latent_steering, sep="\n")
