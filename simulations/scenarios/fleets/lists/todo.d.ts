declare const todo: { add(input: { steps: string[]; remind_ms?: number }): Promise<string>; done(input: { step: number }): Promise<string> };
