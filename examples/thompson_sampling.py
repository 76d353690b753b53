"""A linear bandit inside lax.scan. Each round costs the same, however many came before."""

import jax
import jax.numpy as jnp

import jaxreg

TRUTH = (1.0, -0.5, 0.25)
PRIOR = {"precision": 1.0, "df": 2, "s": 1}


def main():
    prior, truth = jaxreg.Conjugate(**PRIOR), jnp.array(TRUTH)

    def play(moments, key):
        arms_key, guess_key, noise_key = jax.random.split(key, 3)
        arms = jax.random.normal(arms_key, (10, 3))
        guess = jaxreg.sample(guess_key, jaxreg.posterior(moments, prior, intercept=False)).beta
        arm = arms[jnp.argmax(arms @ guess)]
        reward = arm @ truth + jax.random.normal(noise_key)
        regret = jnp.max(arms @ truth) - arm @ truth
        return jaxreg.merge(moments, jaxreg.moments(arm[None], reward[None])), (arm, reward, regret)

    keys = jax.random.split(jax.random.key(0), 2000)
    moments, (arms, rewards, regret) = jax.lax.scan(play, jaxreg.Moments.empty(3), keys)
    post = jaxreg.posterior(moments, prior, intercept=False)
    print(post)
    print(f"Mean regret: {regret[:50].mean():.3f} at first, {regret[-500:].mean():.3f} at the end.")
    return post, arms, rewards, regret


if __name__ == "__main__":
    main()
