declare const tracker: { "close-ticket"(input: { id: number }): Promise<object> };
