declare const cards: Record<"charge" | "release", (input: { order: number }, step?: StepOptions) => Promise<string>>;
