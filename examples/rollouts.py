"""Learn from rollouts that actors put on an asyncio.Queue while the learner runs."""

import asyncio

import torch

import aioloader

PAYOUTS = torch.tensor([0.1, 0.3, 0.9, 0.2])  # a slot machine with four arms


async def act(policy: torch.Tensor, queue: asyncio.Queue) -> None:
    while True:
        arm = int(torch.distributions.Categorical(logits=policy.detach()).sample())
        await asyncio.sleep(0.001)  # the environment takes its time
        await queue.put({"arm": arm, "reward": float(torch.rand(()) < PAYOUTS[arm])})


async def main() -> None:
    torch.manual_seed(0)
    policy = torch.zeros(len(PAYOUTS), requires_grad=True)
    optimizer = torch.optim.SGD([policy], lr=1.0)
    queue = asyncio.Queue(maxsize=16)
    actors = [asyncio.create_task(act(policy, queue)) for _ in range(8)]

    # prefetch=0 takes nothing from the queue before it is needed, so rollouts are fresh.
    pipeline = aioloader.source(queue).batch(32, max_wait=0.1).take(60)
    async with aioloader.Loader(pipeline, prefetch=0) as loader:
        async for batch in loader:
            advantage = batch["reward"] - batch["reward"].mean()
            optimizer.zero_grad()
            (-(policy.log_softmax(0)[batch["arm"]] * advantage).mean()).backward()
            optimizer.step()

    for actor in actors:
        actor.cancel()
    print(f"the best arm is {int(policy.argmax())}")


if __name__ == "__main__":
    asyncio.run(main())
